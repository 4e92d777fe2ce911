"""Each feature, through each interface, on each driver, beside a floor: `make bench-wide`.

A feature joins with a function marked `@case` in a file named `cases_*.py`, and a driver with an entry in `drivers.py`.
"""
