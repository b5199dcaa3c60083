"""A graph and feeds in, arrays out."""

from samediff.backends import eager as eager  # defining its evaluator registers it
