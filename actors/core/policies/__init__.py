"""The rules that decide who goes first, where, and at whose cost.

`interface.py` says what a policy can do, and `table.py` lists the policies. `placement/` holds
YuniKorn's placement rules, which run before an application has a queue, in a table of their own.
"""
