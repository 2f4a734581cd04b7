/* Whether this CPU has the instructions that a Program was compiled for. */
#pragma once

#include "program.h"

/* Fails with the names of those that it lacks. */
int require_features(const program *);
