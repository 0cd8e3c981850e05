"""Language models: what each input is for, and the masks, positions and caches that samples cannot show."""
