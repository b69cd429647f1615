"""Pickles values, in the same way from the laptop to the job and back.

What these pickles call when they are loaded is in `revive` and `revive_classes`.
"""
