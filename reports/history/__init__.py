"""The nightly report: run folders are grouped into nights, compared over time, and shown on one page.

`nights` and `reading` are cheap to import. The other modules import scipy, ruptures or plotly.
"""
