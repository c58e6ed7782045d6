"""Argument checks and other plumbing. Nothing here defines a byte."""
