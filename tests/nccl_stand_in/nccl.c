/* A stand-in for libnccl, for machines without a GPU. It proves meshkit's side of the calls, and nothing of NCCL's.
 *
 * It is compiled against NVIDIA's nccl.h, so signatures, constants and the config's layout are the real ones. Ranks
 * exchange their buffers as files in $STAND_IN_DIRECTORY. fake_cuda.py puts each launch on its stream, and runs it.
 *
 * It is as unkind as the real library may be:
 *  - All communicators of a process share one order, so ranks that launch in opposite orders deadlock.
 *  - A GPU may start kernels on different streams in any order. Launches that leave it that choice are counted.
 *  - An abort lets the peers finish with garbage, and drops what has yet to be sent.
 *  - Floats are rounded after each step, and an average multiplies first.
 *  - In non-blocking mode a launch comes some polls after its call. Before 2.27 that mode is refused.
 *  - In blocking mode, the start and the first launch wait for the peers.
 *  - An abort while a thread is inside such a call is noted as forbidden.
 *  - Ending a communicator makes a context on the calling thread's device.
 */
#include <math.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV };
enum { MOST_RANKS = 16, POLLS_IN_PROGRESS = 2, GARBAGE = 0x55, PROXY_DELAY = 300000 };

struct Call {
  enum Kind kind;
  const char *send;
  char *receive;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer; /* or root */
  char name[32];
};

struct Launch {
  ncclComm_t comm;
  cudaStream_t stream;
  struct Call *calls;
  int count, has_sent;
  struct Launch *next;
};

struct ncclComm {
  char name[33];
  int rank, size, device, blocking, busy_polls, connected, collectives, sends[MOST_RANKS], receives[MOST_RANKS];
  _Atomic int joined, aborted, destroyed, unsent, inside;
  ncclResult_t error;
  struct Launch *waiting, *ended;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The launches in their order: the first that has not ended, the first that is not on its stream, and the end. */
static struct Launch *running, *unclaimed, **last = &running;
static __thread struct Launch *group;
static __thread int group_depth, device;
static _Atomic int contexts, unordered;
static char chosen_fault[64];
static const char *last_error = "";

static int fault(const char *name) { return !strcmp(chosen_fault, name); }

static void note(const char *event, const char *detail) {
  char path[4096];
  snprintf(path, sizeof path, "%s/log-%d", getenv("STAND_IN_DIRECTORY"), getpid());
  FILE *log = fopen(path, "a");
  fprintf(log, "%s %s\n", event, detail);
  fclose(log);
}

static ncclResult_t fail(ncclResult_t result, const char *why) {
  last_error = why;
  return result;
}

/* ---- The wire ---- */

static char *path_of(ncclComm_t comm, const char *name, int rank) {
  static __thread char path[4096];
  snprintf(path, sizeof path, "%s/%s-%s-%d", getenv("STAND_IN_DIRECTORY"), comm->name, name, rank);
  return path;
}

static void publish(ncclComm_t comm, const char *name, const void *data, size_t size) {
  char draft[4200];
  snprintf(draft, sizeof draft, "%s.draft", path_of(comm, name, comm->rank));
  FILE *file = fopen(draft, "w");
  fwrite(data, 1, size, file);
  fclose(file);
  rename(draft, path_of(comm, name, comm->rank));
}

static int count_published(ncclComm_t comm, const char *name) {
  int count = 0;
  for (int rank = 0; rank < comm->size; rank++) count += rank != comm->rank && !access(path_of(comm, name, rank), F_OK);
  return count;
}

static int all_published(ncclComm_t comm, const char *name) { return count_published(comm, name) == comm->size - 1; }

static void fetch(ncclComm_t comm, struct Call *call, int rank, size_t offset, size_t size, void *into) {
  if (rank == comm->rank) {
    memmove(into, call->send + offset, size);
    return;
  }
  FILE *file = fopen(path_of(comm, call->name, rank), "r");
  fseek(file, offset, SEEK_SET);
  if (fread(into, 1, size, file) != size) memset(into, GARBAGE, size);
  fclose(file);
}

/* ---- Arithmetic ---- */

#define EACH_INTEGER(X) \
  X(ncclInt8, int8_t) X(ncclUint8, uint8_t) X(ncclInt32, int32_t) X(ncclUint32, uint32_t) X(ncclInt64, int64_t) \
  X(ncclUint64, uint64_t)
#define EACH_FLOAT(X) X(ncclFloat16, _Float16) X(ncclFloat32, float) X(ncclFloat64, double)

static size_t width(ncclDataType_t type) {
#define X(name, ctype) if (type == name) return sizeof(ctype);
  EACH_INTEGER(X) EACH_FLOAT(X)
#undef X
  return type == ncclBfloat16 ? 2 : 0;
}

static double load(ncclDataType_t type, const void *at) {
#define X(name, ctype) if (type == name) return *(const ctype *)at;
  EACH_FLOAT(X)
#undef X
  float number = 0; /* bfloat16 is the upper half of a float */
  memcpy((char *)&number + 2, at, 2);
  return number;
}

static double store(ncclDataType_t type, void *at, double value) {
#define X(name, ctype) if (type == name) return *(ctype *)at = value;
  EACH_FLOAT(X)
#undef X
  union { float number; uint32_t bits; } wide = {value};
  *(uint16_t *)at = isnan(value) ? 0x7fc0 : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
  return load(type, at);
}

static void combine(struct Call *call, int ranks, const char *first, size_t stride, char *result) {
  ncclRedOp_t op = call->op;
#define X(name, ctype) \
  if (call->type == name) { \
    ctype total = *(const ctype *)first; \
    for (int rank = 1; rank < ranks; rank++) { \
      ctype next = *(const ctype *)(first + rank * stride); \
      total = op == ncclProd ? (uint64_t)total * next : op == ncclMin ? (next < total ? next : total) \
            : op == ncclMax ? (next > total ? next : total) : (uint64_t)total + next; \
    } \
    *(ctype *)result = op == ncclAvg ? total / ranks : total; \
    return; \
  }
  EACH_INTEGER(X)
#undef X
  double total = 0, factor = op == ncclAvg ? store(call->type, result, 1.0 / ranks) : 1;
  for (int rank = 0; rank < ranks; rank++) {
    double next = store(call->type, result, factor * load(call->type, first + rank * stride));
    /* fmin and fmax ignore a NaN, as NCCL's do. */
    total = !rank ? next : op == ncclProd ? total * next : op == ncclMin ? fmin(total, next)
          : op == ncclMax ? fmax(total, next) : total + next;
    total = store(call->type, result, total);
  }
}

static void reduce(ncclComm_t comm, struct Call *call, size_t offset) {
  size_t item = width(call->type), size = call->count * item;
  char *parts = malloc(size * comm->size);
  for (int rank = 0; rank < comm->size; rank++) fetch(comm, call, rank, offset, size, parts + rank * size);
  for (size_t at = 0; at < size; at += item) combine(call, comm->size, parts + at, size, call->receive + at);
  free(parts);
}

/* ---- Kernels ---- */

struct Parcel {
  ncclComm_t comm;
  const char *name;
  size_t size;
  char data[];
};

static void *send_late(void *argument) {
  struct Parcel *parcel = argument;
  usleep(PROXY_DELAY);
  if (!parcel->comm->aborted) publish(parcel->comm, parcel->name, parcel->data, parcel->size);
  parcel->comm->unsent--;
  free(parcel);
  return NULL;
}

static void send_part(ncclComm_t comm, struct Call *call) {
  size_t size = call->count * width(call->type) * (call->kind == REDUCE_SCATTER ? comm->size : 1);
  if (call->kind == RECV) return;
  if (!fault("sends late")) return publish(comm, call->name, call->send, size);
  struct Parcel *parcel = malloc(sizeof *parcel + size); /* the kernel ends, and a proxy thread holds the data */
  *parcel = (struct Parcel){comm, call->name, size};
  memcpy(parcel->data, call->send, size);
  comm->unsent++;
  pthread_t proxy;
  pthread_create(&proxy, NULL, send_late, parcel);
  pthread_detach(proxy);
}

static int has_arrived(ncclComm_t comm, struct Call *call) {
  if (call->kind == RECV) return !access(path_of(comm, call->name, call->peer), F_OK);
  return call->kind == SEND || all_published(comm, call->name);
}

static void receive_part(ncclComm_t comm, struct Call *call) {
  size_t size = call->count * width(call->type);
  if (call->kind == ALL_REDUCE || (call->kind == REDUCE && call->peer == comm->rank)) reduce(comm, call, 0);
  if (call->kind == REDUCE_SCATTER) reduce(comm, call, size * comm->rank);
  if (call->kind == BROADCAST || call->kind == RECV) fetch(comm, call, call->peer, 0, size, call->receive);
  for (int rank = 0; call->kind == ALL_GATHER && rank < comm->size; rank++)
    fetch(comm, call, rank, 0, size, call->receive + rank * size);
}

static int run(struct Launch *launch) {
  ncclComm_t comm = launch->comm;
  if (comm->aborted) return 1;
  if (fault("dies at work")) raise(SIGKILL);
  if (fault("fails at work")) comm->error = fail(ncclRemoteError, "Connection closed by remote peer");
  if (fault("stalls at work") || comm->error) return 0;
  for (int i = 0; !launch->has_sent && i < launch->count; i++) send_part(comm, &launch->calls[i]);
  launch->has_sent = 1;
  if (fault("reads only after a peer's abort") && !count_published(comm, "abort")) return 0;
  for (int i = 0; i < launch->count; i++)
    if (!has_arrived(comm, &launch->calls[i])) return 0;
  for (int i = 0; i < launch->count; i++) receive_part(comm, &launch->calls[i]);
  comm->ended = launch;
  return 1;
}

static void start(struct Launch *launch) {
  note("launch", launch->comm->name);
  *last = launch, last = &launch->next;
  if (!unclaimed) unclaimed = launch;
}

static void spoil(struct Launch *launch) {
  for (int i = 0; launch && i < launch->count; i++) publish(launch->comm, launch->calls[i].name, "", 0);
}

/* ---- For fake_cuda.py and gpus.py ---- */

void stand_in_set_fault(const char *name) { snprintf(chosen_fault, sizeof chosen_fault, "%s", name); }

void stand_in_set_device(int chosen) { device = chosen; }

int stand_in_contexts(void) { return contexts; }

int stand_in_unordered(void) { return unordered; }

/* The next launch that is to be put on a stream, if any. */
struct Launch *stand_in_claim(cudaStream_t *stream) {
  pthread_mutex_lock(&lock);
  struct Launch *launch = unclaimed;
  if (launch) *stream = launch->stream, unclaimed = launch->next;
  pthread_mutex_unlock(&lock);
  return launch;
}

/* For a launch that is first on its stream. Returns whether it has ended. */
int stand_in_run(struct Launch *launch) {
  pthread_mutex_lock(&lock);
  unordered += launch != running;
  int ended = launch == running && run(launch);
  if (ended && !(running = launch->next)) last = &running;
  pthread_mutex_unlock(&lock);
  return ended;
}

/* ---- NCCL's interface ---- */

ncclResult_t ncclGetVersion(int *version) {
  *version = fault("is 2.26") ? NCCL_VERSION(2, 26, 2) : NCCL_VERSION_CODE - fault("is older");
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : result == ncclRemoteError ? "remote error" : "other error";
}

const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  if (fault("has no id")) return fail(ncclSystemError, "Bootstrap : no socket interface found");
  if (fault("is late with the id")) sleep(2);
  if (fault("dies before the id")) raise(SIGKILL);
  memset(id, 0, sizeof *id); /* the real one has NULs too, so the name goes last */
  return getrandom(id->internal + NCCL_UNIQUE_ID_BYTES - 16, 16, 0) == 16 ? ncclSuccess : ncclSystemError;
}

static ncclResult_t meet(ncclComm_t comm, const char *name) {
  publish(comm, name, "", 0);
  comm->inside++;
  while (!all_published(comm, name) && !comm->aborted) usleep(1000);
  comm->inside--;
  return comm->aborted ? fail(ncclInternalError, "aborted") : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;
  if (config->size != offsetof(ncclConfig_t, netName) + sizeof usual.netName || config->magic != usual.magic ||
      config->version != NCCL_VERSION(2, 17, 0) || (config->blocking | 1) != 1 ||
      config->cgaClusterSize != usual.cgaClusterSize || config->minCTAs != usual.minCTAs ||
      config->maxCTAs != usual.maxCTAs || config->netName != usual.netName)
    return fail(ncclInvalidArgument, "the config is not 2.17's, with a mode and otherwise unset");
  if (fault("is 2.26") && !config->blocking) return fail(ncclInternalError, "this release hangs in non-blocking mode");
  if (fault("cannot start")) return fail(ncclInvalidUsage, "Error: network IB not found.");
  ncclComm_t comm = *made = calloc(1, sizeof *comm);
  for (int i = 0; i < 16; i++) sprintf(comm->name + 2 * i, "%02hhx", id.internal[NCCL_UNIQUE_ID_BYTES - 16 + i]);
  comm->rank = rank, comm->size = size, comm->device = device, comm->blocking = config->blocking;
  contexts |= 1 << device;
  note("init", comm->name);
  comm->joined = comm->blocking;
  if (comm->blocking) return meet(comm, "init");
  comm->busy_polls = POLLS_IN_PROGRESS;
  publish(comm, "init", "", 0);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  if (comm->aborted || comm->destroyed) abort(); /* the real one has freed it */
  pthread_mutex_lock(&lock);
  comm->joined = comm->joined || all_published(comm, "init");
  if (comm->joined && comm->busy_polls && !--comm->busy_polls && comm->waiting) start(comm->waiting), comm->waiting = NULL;
  *state = comm->error ? comm->error : !comm->joined || comm->busy_polls ? ncclInProgress : ncclSuccess;
  pthread_mutex_unlock(&lock);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  note("finalize", comm->name);
  contexts |= 1 << device;
  while (comm->unsent) usleep(1000);
  while (fault("hangs in its end")) pause();
  comm->busy_polls = comm->blocking ? 0 : POLLS_IN_PROGRESS;
  return comm->blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->busy_polls || comm->aborted || comm->destroyed++) abort();
  note("destroy", comm->name);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  pthread_mutex_lock(&lock);
  if (comm->destroyed || comm->aborted++) abort();
  note(comm->inside ? "forbidden-abort" : "abort", comm->name);
  contexts |= 1 << device;
  /* Kernels that are cut short still signal their peers, and may overrun what those have yet to read. */
  for (struct Launch *launch = running; launch; launch = launch->next)
    if (launch->comm == comm) spoil(launch), spoil(comm->ended);
  publish(comm, "abort", "", 0);
  pthread_mutex_unlock(&lock);
  while (fault("hangs in its end")) pause();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd(void) {
  if (!group_depth) return fail(ncclInvalidUsage, "not in a group call");
  struct Launch *launch = group;
  if (--group_depth || !launch) return ncclSuccess;
  ncclComm_t comm = launch->comm;
  group = NULL;
  if (comm->blocking && !comm->connected++ && meet(comm, "connect")) return ncclInternalError;
  pthread_mutex_lock(&lock);
  if (comm->blocking) start(launch);
  else comm->waiting = launch, comm->busy_polls = POLLS_IN_PROGRESS;
  pthread_mutex_unlock(&lock);
  return comm->blocking ? ncclSuccess : ncclInProgress;
}

static ncclResult_t enqueue(ncclComm_t comm, cudaStream_t stream, struct Call call) {
  if (comm->aborted || comm->destroyed) abort();
  if (!comm->joined || comm->busy_polls) return fail(ncclInvalidArgument, "the last operation is still in progress");
  if (comm->device != device) return fail(ncclInvalidUsage, "the thread is on another device than the communicator");
  if (!width(call.type) || !call.send || !call.receive) return fail(ncclInvalidArgument, "bad type or buffer");
  if (call.kind == SEND) sprintf(call.name, "to%d-%d", call.peer, comm->sends[call.peer]++);
  else if (call.kind == RECV) sprintf(call.name, "to%d-%d", comm->rank, comm->receives[call.peer]++);
  else sprintf(call.name, "%d", comm->collectives++);
  ncclGroupStart();
  if (!group) group = calloc(1, sizeof *group), group->comm = comm, group->stream = stream;
  group->calls = realloc(group->calls, (group->count + 1) * sizeof call);
  group->calls[group->count++] = call;
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){ALL_REDUCE, send, receive, count, type, op});
}

ncclResult_t ncclReduce(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){REDUCE, send, receive, count, type, op, root});
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){REDUCE_SCATTER, send, receive, count, type, op});
}

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){BROADCAST, send, receive, count, type, .peer = root});
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){ALL_GATHER, send, receive, count, type});
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){SEND, send, (char *)send, count, type, .peer = peer});
}

ncclResult_t ncclRecv(void *receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue(comm, stream, (struct Call){RECV, receive, receive, count, type, .peer = peer});
}
