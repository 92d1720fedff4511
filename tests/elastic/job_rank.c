/* One rank of an elastic job that fits a line. Each argument is NAME=VALUE, and each line of output
 * is a JSON object. test_job_in_c.py has the same training in Python. */
#define _POSIX_C_SOURCE 200809L
#include <ddpffi.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { WEIGHTS = 2, FIRST_STEP_WITH_MOMENTUM = 2, LONGEST_HISTORY = 3 };

/* An entry of the state whose length changes. With a length of 0 it is not part of the state. */
typedef struct {
  const char* name;
  double* values;
  int64_t length;
} List;

static char** arguments;
static DdpJob* job;
static DdpReducer* reducer;
static const int64_t weight_count = WEIGHTS;
static double weights[WEIGHTS + 1], gradient[WEIGHTS];
/* It starts at another value on each rank, as a random generator does. */
static int64_t counter;
static List momentum = {"momentum", NULL, 0}, history = {"history", NULL, 0};
static List* const lists[] = {&momentum, &history, NULL};

static const char* text(const char* name) {
  const size_t length = strlen(name);
  for (char** word = arguments; *word != NULL; ++word) {
    if (strncmp(*word, name, length) == 0 && (*word)[length] == '=') return *word + length + 1;
  }
  return NULL;
}

static int64_t number(const char* name, int64_t otherwise) {
  return text(name) != NULL ? atoll(text(name)) : otherwise;
}

static void require(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(Error_code(error));
}

static DdpTensor doubles(double* values, const int64_t* length) {
  return (DdpTensor){.data = values, .dtype = DDP_FLOAT64, .ndim = 1, .shape = length};
}

static void resize(List* list, int64_t length) {
  list->values = realloc(list->values, (length + 1) * sizeof(double));
  while (list->length < length) list->values[list->length++] = 0;
  list->length = length;
}

static DdpError* save(void* user_data, DdpJobState* state) {
  DdpError* error = JobState_describe(state, user_data);
  for (List* const* list = lists; *list != NULL && error == NULL; ++list) {
    const DdpNamedTensor entry = {(*list)->name, doubles((*list)->values, &(*list)->length)};
    if ((*list)->length > 0) error = JobState_add(state, &entry, 1);
  }
  return error;
}

static DdpError* load(void* user_data, DdpJobState* state) {
  int64_t count = 0;
  (void)user_data;
  require(JobState_count(state, &count));
  for (List* const* list = lists; *list != NULL; ++list) {
    int64_t length = 0;
    for (int64_t index = 0; index < count; ++index) {
      const char* name = NULL;
      DdpTensorView view;
      require(JobState_get(state, index, &name, &view));
      if (strcmp(name, (*list)->name) != 0) continue;
      length = view.memory.shape[0];
      /* The header says that values of the same shape are in place already. */
      if (length == (*list)->length) continue;
      resize(*list, length);
      memcpy((*list)->values, view.memory.data, length * sizeof(double));
    }
    (*list)->length = length;
  }
  return NULL;
}

static DdpError* on_group(void* user_data, DdpGroup* group) {
  const DdpNamedTensor parameter = {"weights", doubles(weights, &weight_count)};
  const DdpTensor its_gradient = doubles(gradient, &weight_count);
  /* The reducer's own broadcast would hide a wrong transfer by the job. */
  const DdpReducerOptions options = {.struct_size = sizeof options, .skip_init_broadcast = 1};
  DdpError* error = NULL;
  (void)user_data;
  if (reducer != NULL) {
    error = DDP_set_group(reducer, group);
  } else if ((error = DDP_New(group, &parameter, 1, NULL, 0, &options, &reducer)) == NULL) {
    error = DDP_set_gradient(reducer, "weights", &its_gradient);
  }
  Error_Free(PG_Free(group));
  return error;
}

static void die_if(const char* place, int64_t step) {
  if (number(place, -1) == step) raise(SIGKILL);
}

/* Steps have 1 to 5 rows. A rank with none has a weight of 0, and a gradient that is not finite. */
static DdpError* average_gradient(int64_t step, int64_t rank, int64_t size) {
  int rows = 0;
  gradient[0] = gradient[1] = 0;
  for (int64_t row = rank; row <= step % 5; row += size, ++rows) {
    const double x = (double)((step + 5 * row) % 17) / 17;
    const double miss = weights[0] * x + weights[1] - (3 * x + 1);
    gradient[0] += miss * x;
    gradient[1] += miss;
  }
  for (int i = 0; i < WEIGHTS; ++i) gradient[i] = rows > 0 ? gradient[i] / rows : NAN;
  require(DDP_set_weight(reducer, rows));
  DdpError* error = DDP_mark_ready(reducer, "weights");
  return error != NULL ? error : DDP_sync(reducer);
}

static void update(int64_t step) {
  if (step == FIRST_STEP_WITH_MOMENTUM) resize(&momentum, WEIGHTS);
  for (int i = 0; i < momentum.length; ++i) {
    gradient[i] = momentum.values[i] = 0.5 * momentum.values[i] + gradient[i];
  }
  for (int i = 0; i < WEIGHTS; ++i) weights[i] -= 0.01 * gradient[i];
  resize(&history, (history.length + 1) % (LONGEST_HISTORY + 1));
  if (history.length > 0) history.values[history.length - 1] = weights[0];
  ++counter;
}

static DdpError* take_step(int64_t step) {
  DdpGroup* group = NULL;
  int64_t rank = -1, size = 0;
  require(Job_group(job, &group));
  require(PG_rank(group, &rank));
  require(PG_size(group, &size));
  printf("{\"began\": [%d, %d]}\n", (int)step, (int)size);
  die_if("die_before_sync", step);
  DdpError* error = average_gradient(step, rank, size);
  if (error != NULL) return error;
  if (number("reports_changes", 0)) require(Job_mark_changed(job));
  update(step);
  die_if("die_after_update", step);
  if (step < number("barriers_from", INT64_MAX)) return NULL;
  /* Once a rank is past this barrier, all have changed their state, and none can end the step. */
  if ((error = PG_barrier(group, NULL, NULL)) != NULL) return error;
  die_if("die_between_barriers", step);
  return PG_barrier(group, NULL, NULL);
}

static DdpError* function(void* user_data, DdpSlice* result) {
  static unsigned char bytes[3];
  const int64_t step = *(const int64_t*)user_data;
  printf("{\"ran\": %d}\n", (int)step);
  die_if("die_in_function", step);
  if (number("function_fails", 0)) return Error_New(DDP_ERROR_SYSTEM, "the disk is full");
  bytes[0] = (unsigned char)number("rank", 0);
  bytes[2] = (unsigned char)step;
  *result = (DdpSlice){bytes, sizeof bytes};
  return NULL;
}

static void call_on_one_rank(int64_t step) {
  DdpBytes* result = NULL;
  DdpSlice view;
  DdpError* error = Job_on_one_rank(job, function, &step, &result);
  if (error != NULL) {
    printf("{\"error\": [%d, \"%s\"]}\n", Error_code(error), Error_message(error));
    Error_Free(error);
    return;
  }
  require(Bytes_view(result, &view));
  printf("{\"result\": [");
  for (int i = 0; i < view.size; ++i) {
    printf("%s%d", i > 0 ? ", " : "", ((const unsigned char*)view.data)[i]);
  }
  printf("]}\n");
  require(Bytes_Free(result));
}

static void print_values(const char* name, const double* values, int64_t length) {
  printf("\"%s\": [", name);
  for (int i = 0; i < length; ++i) printf("%s%.17g", i > 0 ? ", " : "", values[i]);
  printf("], ");
}

static void start_job(void) {
  const int64_t length = number("weight_count", WEIGHTS);
  const DdpNamedTensor tensors[] = {
      {text("name") != NULL ? text("name") : "weights", doubles(weights, &length)},
      {"counter", {.flags = DDP_STATE_MAY_START_DIFFERENT, .data = &counter, .dtype = DDP_INT64}}};
  const DdpGroupOptions group = {.struct_size = sizeof group, .timeout_ms = 60000};
  DdpJobOptions options = {.struct_size = sizeof options,
                           .group = &group,
                           .rank = number("rank", 0),
                           .size = number("size", 0),
                           .min_size = number("min_size", 0),
                           .checkpoint = text("checkpoint"),
                           .checkpoint_every = number("checkpoint_every", 0),
                           .settings = text("settings"),
                           .reports_changes = number("reports_changes", 0),
                           .save = save,
                           .load = load,
                           .on_group = on_group,
                           .user_data = (void*)(text("model") != NULL ? text("model") : "a line")};
  counter = number("counter", 0);
  require(Store_NewFile(text("store"), 0, NULL, &options.store));
  require(Job_New(tensors, 2, &options, &job));
  require(Store_Free(options.store));
}

int main(int argc, char** argv) {
  const struct timespec pause = {0, 1000000};
  int64_t step = 0;
  DdpError* error = NULL;
  (void)argc;
  arguments = argv;
  setvbuf(stdout, NULL, _IOLBF, 0);
  start_job();
  require(Job_step(job, &step));
  while (error == NULL && step < number("steps", 0)) {
    if (text("stop_file") != NULL) {
      nanosleep(&pause, NULL);
      if (access(text("stop_file"), F_OK) == 0) require(Job_request_stop(job));
    }
    require(Job_begin_step(job));
    if (step == number("stop_in", -1)) require(Job_request_stop(job));
    error = Job_end_step(job, take_step(step));
    require(Job_step(job, &step));
    if (error == NULL && step == number("call_after", -1)) call_on_one_rank(step);
  }
  printf("{\"state\": {");
  print_values("weights", weights, WEIGHTS);
  for (List* const* list = lists; *list != NULL; ++list) {
    print_values((*list)->name, (*list)->values, (*list)->length);
  }
  printf("\"step\": %d}, \"counter\": %d}\n", (int)step, (int)counter);
  require(DDP_Free(reducer));
  require(Job_Free(job));
  require(error);
  return 0;
}
