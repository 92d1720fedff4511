sources += files(
)

vectorised_sources += files(
)
