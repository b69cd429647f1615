"""What travels, as a hashed listing. A bundle's tarball is one way to write that listing."""
