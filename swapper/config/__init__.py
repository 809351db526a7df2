"""YAML in, one frozen typed value out."""
