"""What every part uses: errors, notices, and the files that users name."""
