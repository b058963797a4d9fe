"""Running threads one step at a time, under a scheduler that chooses every switch."""
