"""Measurements on real processes. They share the tests' harness, and stay out of CI."""
