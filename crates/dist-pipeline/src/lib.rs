//! Pipeline schedules as data, their simulator and their executor.
