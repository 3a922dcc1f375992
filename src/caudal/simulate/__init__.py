"""What a policy would have done to logged traffic: the real meters on the log's own clock, and no store.

logs -> formats (dialects, callers, routing, times) -> entries in time order -> replay -> ledgers -> report
"""
