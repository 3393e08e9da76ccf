"""The transport for replicas that are separate jobs, called sites. It syncs through a bucket.

Start reading at `transport.py`. docs/site-protocol.md describes the protocol.
"""
