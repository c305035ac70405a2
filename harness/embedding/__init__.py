"""Inputs, modules and reference models for the embedding family."""
