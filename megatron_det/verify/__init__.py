"""Launching jobs and comparing them."""
