"""Calling a target that names `process_group` on several processes at once.

The worker stays the judge: to it, the whole group is one call that takes all tokens and returns all rows.
"""
