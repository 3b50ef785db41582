/* The state file of a stub library: "key value" lines, looked at afresh on every call. */
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { VALUE_SIZE = 1024, MOST_NUMBERS = 128 };

static pthread_mutex_t state_lock = PTHREAD_MUTEX_INITIALIZER;
static char state[1 << 18];
static int state_file = -1;

/* Lines by the hash of their key, so that a call costs the same however many GPUs there are. */
enum { SLOTS = 1 << 14 };
static const char *lines[SLOTS];

/* `line` starts with the line break before its key. */
static const char **slot_of(const char *line) {
    size_t length = strcspn(line + 1, " \n") + 2, hash = 0;
    for (size_t i = 0; i < length; i++) hash = hash * 131 + line[i];
    while (lines[hash % SLOTS] && strncmp(lines[hash % SLOTS], line, length)) hash++;
    return &lines[hash % SLOTS];
}

/* A writer replaces the file, which leaves the one that we hold without a name. */
static void refresh_state(void) {
    struct stat held;
    if (state_file >= 0 && fstat(state_file, &held) == 0 && held.st_nlink > 0) return;
    if (state_file >= 0) close(state_file);
    const char *path = getenv(STATE_VARIABLE);
    state_file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t size = state_file < 0 ? 0 : read(state_file, state, sizeof state - 1);
    state[size > 0 ? size : 0] = 0;
    memset(lines, 0, sizeof lines);
    for (const char *line = strchr(state, '\n'); line; line = strchr(line + 1, '\n'))
        if (!*slot_of(line)) *slot_of(line) = line;
}

static int find_text(char *value, size_t size, const char *format, va_list arguments) {
    char key[128] = "\n";
    vsnprintf(key + 1, sizeof key - 2, format, arguments);
    strcat(key, " ");
    pthread_mutex_lock(&state_lock);
    refresh_state();
    const char *found = *slot_of(key);
    if (found) {
        found += strlen(key);
        snprintf(value, size, "%.*s", (int)strcspn(found, "\n"), found);
    }
    pthread_mutex_unlock(&state_lock);
    return found != NULL;
}

static int text(char *value, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int found = find_text(value, size, format, arguments);
    va_end(arguments);
    return found;
}

/* Returns how many numbers the key has, or -1 if it is absent. */
static int numbers(u64 values[MOST_NUMBERS], const char *format, ...) {
    char line[VALUE_SIZE], *rest = line;
    va_list arguments;
    va_start(arguments, format);
    int found = find_text(line, sizeof line, format, arguments);
    va_end(arguments);
    if (!found) return -1;
    int count = 0;
    while (*rest && count < MOST_NUMBERS) values[count++] = strtoull(rest, &rest, 10);
    return count;
}

static u64 setting(const char *owner, const char *key) {
    u64 values[MOST_NUMBERS];
    return numbers(values, "%s.%s", owner, key) > 0 ? values[0] : 0;
}

static int open_beside_state(const char *suffix, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s%s", getenv(STATE_VARIABLE), suffix);
    return open(path, flags | O_CREAT | O_CLOEXEC, 0666);
}

/* Logs the call, then acts out whatever fault its owner has been given. Returns the error code. */
static int enter(const char *owner, const char *function) {
    if (setting("library", "log")) {
        int log = open_beside_state(".calls", O_WRONLY | O_APPEND);
        dprintf(log, "%s %s\n", owner, function);
        close(log);
    }
    char only[128];
    if (text(only, sizeof only, "%s.fault_in", owner) && strcmp(only, function)) return 0;
    if (setting(owner, "crash")) abort();
    while (setting(owner, "hang") == 2) pause();
    while (setting(owner, "hang")) usleep(20000);
    u64 delay = setting(owner, "delay_ms");
    if (delay) usleep(1000 * delay);
    return setting(owner, "error");
}
