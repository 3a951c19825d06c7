"""What the Live page holds, offers, shows and exports."""
