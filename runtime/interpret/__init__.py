"""The CPU executor: runs IR of any level with torch's ops."""
