"""Simulated replicas, served over HTTP as vLLM would serve them.

Nothing is imported here, since each replica of `serve --emulate` is a process that must be small.
"""
