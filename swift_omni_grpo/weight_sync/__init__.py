"""Implements both ends of a weight sync: buckets, their transport, loading, and the check that each tensor arrived."""
