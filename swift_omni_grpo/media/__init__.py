"""Decodes images, videos and audio in killable workers, caches the results, and tracks the media settings."""
