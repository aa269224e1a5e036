"""Faults modelled on public reports of wrong results, most of them from other frameworks and runtimes.

Each trigger follows its report. Where a report gives no cause, the wrong values are a guess. None was run on the
backend concerned.
"""
