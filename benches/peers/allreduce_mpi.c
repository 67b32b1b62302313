/* Times an in-place f32 sum under MPI. Each argument is BYTES:CALLS:SAMPLES; for each it prints
   the bytes and the median microseconds per call. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UP_SAMPLES = 2 };

static int ascending(const void *left, const void *right) {
  double difference = *(const double *)left - *(const double *)right;
  return (difference > 0) - (difference < 0);
}

static double median_seconds(size_t bytes, int calls, int samples) {
  int count = (int)(bytes / sizeof(float));
  float *data = calloc(count, sizeof(float));
  double *times = calloc(samples, sizeof(double));
  if (!data || !times) MPI_Abort(MPI_COMM_WORLD, 1);
  for (int sample = -WARM_UP_SAMPLES; sample < samples; sample++) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int call = 0; call < calls; call++)
      MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (sample >= 0) times[sample] = (MPI_Wtime() - start) / calls;
  }
  qsort(times, samples, sizeof(double), ascending);
  double median = times[samples / 2];
  free(times);
  free(data);
  return median;
}

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int index = 1; index < argc; index++) {
    size_t bytes;
    int calls, samples;
    if (sscanf(argv[index], "%zu:%d:%d", &bytes, &calls, &samples) != 3) {
      fprintf(stderr, "expected BYTES:CALLS:SAMPLES, got %s\n", argv[index]);
      MPI_Abort(MPI_COMM_WORLD, 2);
    }
    double seconds = median_seconds(bytes, calls, samples);
    if (rank == 0) printf("%zu %.3f\n", bytes, seconds * 1e6);
  }
  MPI_Finalize();
  return 0;
}
