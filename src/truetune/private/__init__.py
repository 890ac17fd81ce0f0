"""All uses of other libraries' private APIs, kept together so that an upgrade breaks only this package."""
