"""The scheduler, one of the kernel's four jobs: many sessions at once, and one turn at a time in each.

It also serves those who are outside a turn: streams that follow one, calls lent to other processes, and orders.
"""
