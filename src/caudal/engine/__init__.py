"""Windows, buckets, slots and ceilings: steps out, a Decision back. Pure: integers, with time passed in."""
