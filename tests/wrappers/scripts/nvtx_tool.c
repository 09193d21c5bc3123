/* The least of an NVTX tool: it prints each range that is pushed in a domain. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { CALLBACKS = 1, CORE2 = 5, PUSH = 4, REGISTER = 10, CREATE = 12 };
typedef void (*Function)(void);
typedef struct { size_t size; int (*get)(int, Function ***, unsigned *); } Exports;
typedef struct { char skipped[40]; const char *message; } Event;

static const char *create(const char *name) { return strdup(name); }
static const char *keep(const char *domain, const char *text) { return strdup(text); }

static int push(const char *domain, const Event *event) {
  printf("%s: %s\n", domain, event->message);
  return 0;
}

int InitializeInjectionNvtx2(const Exports *(*exports)(uint32_t)) {
  Function **table;
  unsigned count;
  exports(CALLBACKS)->get(CORE2, &table, &count);
  *table[CREATE] = (Function)create;
  *table[REGISTER] = (Function)keep;
  *table[PUSH] = (Function)push;
  return 1;
}
