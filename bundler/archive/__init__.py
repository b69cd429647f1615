"""Opens what earlier releases stored, where today's code alone would not."""
