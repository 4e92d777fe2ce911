"""The three-time rule: calls that recur across turns, and the program that makes them with no model.

Read `_runs` (what recurs), `_plan` (where each argument comes from), `_inference`, `_code`, and then `_miner`.
"""
