"""Checks that know about rewrites: each region against its replacement, and bisecting."""
