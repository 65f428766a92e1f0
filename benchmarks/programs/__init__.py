"""The programs, as the users of each engine would write them. Equal names mean equal results.

Fusery and JAX run the NumPy spelling of whatever their own modules lack.
"""
