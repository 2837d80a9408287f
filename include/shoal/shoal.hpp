// Shoal: collective communication. This header brings in all that a job needs.
#pragma once

#include "shoal/call.hpp"
#include "shoal/communicator.hpp"
#include "shoal/error.hpp"
#include "shoal/fused.hpp"
#include "shoal/handle.hpp"
#include "shoal/init.hpp"
#include "shoal/interrupt.hpp"
#include "shoal/memory.hpp"
#include "shoal/moe.hpp"
#include "shoal/rank_table.hpp"
#include "shoal/status.hpp"
#include "shoal/stream.hpp"
#include "shoal/types.hpp"
