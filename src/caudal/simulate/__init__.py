"""What a policy would have done to logged traffic: the real meters on the log's own clock, and no store.

logs -> formats -> entries in time order -> replay -> a ledger for each limit -> report -> page
"""
