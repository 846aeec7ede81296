"""What a call prints: made safe to show, bounded, and kept whole in the artifact store."""
