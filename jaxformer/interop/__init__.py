"""Bridges to other libraries. None of them is imported until its bridge is used."""
