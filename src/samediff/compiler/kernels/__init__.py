"""The generators that write one kernel each."""
