"""What the package relies on in other frameworks: their lowest versions, and a module for each one's private API.

In those modules, the names in `IF_PRESENT` are not checked, as only some versions or some objects have them.
"""
