"""A module of settings, for edits that change another module's attribute."""

scale = 1.0
