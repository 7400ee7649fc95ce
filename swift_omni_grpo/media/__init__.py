"""What the processors make of media, and the settings that decide it."""
