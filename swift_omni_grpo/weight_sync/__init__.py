"""Both ends of a weight sync: buckets, the link, loading, and the proof that each tensor arrived."""
