"""Standalone scripts that show a finding with torch and the library at fault alone."""
