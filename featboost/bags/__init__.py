"""Multiple-instance learning: reading bags, aggregating them, and scoring their instances."""
