"""Requests, from their arrival at a front end through a scheduler's queue to their last token."""
