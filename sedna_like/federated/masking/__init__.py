"""Secure aggregation by double masking. Unmasking a group's sum needs a key from every member.

After Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning", 2017.
docs/secure-aggregation.md describes the protocol.
"""
