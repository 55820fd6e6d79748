"""A trained agent in use: acting, scoring and filming."""
