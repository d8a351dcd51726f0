"""The errors that featstore raises on purpose. Their messages say what to do next."""


class FeatstoreError(Exception):
    """Something failed or was refused, for a reason that the user can act on."""


class SettingsError(FeatstoreError, ValueError):
    """An option or argument has a value that cannot be used."""


class SlideError(FeatstoreError):
    """One slide cannot be read or extracted; others are not affected."""


class StoreError(FeatstoreError):
    """A store cannot be opened, or refuses a change."""


class DamagedStoreError(StoreError):
    """Part of a store is missing or fails its checksum."""


class FeatureSpaceError(StoreError):
    """Two sets of features were not computed the same way."""


class WithdrawnError(StoreError):
    """A slide or its patient was removed from the store, and is not taken back unasked."""


class ModelError(FeatstoreError):
    """A model cannot be read, or written where it was asked for."""


class UnknownNameError(StoreError, KeyError):
    """The store has no such slide or feature set."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes
