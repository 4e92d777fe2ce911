"""What a turn may do: permissions, approvals, budgets and secrets, and the expressions that rules are written in."""
