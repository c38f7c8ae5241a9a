package main

import (
	"flag"
	"maps"
	"os"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// A catalog is the methods of some descriptor sets.
type catalog struct {
	byName map[string]fileformat.Method
	sorted []fileformat.Method
	// services holds the short names of each service's methods.
	services map[string][]string
}

func descriptorsFlag(flags *flag.FlagSet, purpose string) *[]string {
	paths := new([]string)
	flags.Func("descriptors", "a descriptor set, from buf build -o `FILE`, "+purpose+"; may be repeated", func(path string) error {
		*paths = append(*paths, path)
		return nil
	})
	return paths
}

// catalog returns nil if there are no paths, or if one has an error.
func (in *input) catalog(paths []string) *catalog {
	c, ok := &catalog{byName: make(map[string]fileformat.Method), services: make(map[string][]string)}, len(paths) > 0
	for _, path := range paths {
		report := in.report(path)
		c.add(path, report)
		ok = ok && !report.Failed()
	}
	if !ok {
		return nil
	}
	for _, fullMethod := range slices.Sorted(maps.Keys(c.byName)) {
		c.sorted = append(c.sorted, c.byName[fullMethod])
		service, method := descriptor.Split(fullMethod)
		c.services[service] = append(c.services[service], method)
	}
	return c
}

// add does not link the set, so one that was built without its imports will do.
func (c *catalog) add(path string, report *document.Report) {
	data, err := os.ReadFile(path)
	if err != nil {
		reportUnreadable(report, err)
		return
	}
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(data, &set); err != nil || len(set.GetFile()) == 0 {
		report.Errorf(0, "not a binary descriptor set; make one with: buf build -o api.binpb")
		return
	}
	for _, file := range set.GetFile() {
		for _, service := range file.GetService() {
			name := strings.TrimPrefix(file.GetPackage()+"."+service.GetName(), ".")
			for _, m := range service.GetMethod() {
				fullMethod := document.Printable("/" + name + "/" + m.GetName())
				c.byName[fullMethod] = fileformat.Method{
					Name: fullMethod, Stream: m.GetClientStreaming() || m.GetServerStreaming(),
					Idempotent: m.GetOptions().GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN,
				}
			}
		}
	}
}

// find is false for any method if c is nil.
func (c *catalog) find(name string) (m fileformat.Method, ok bool) {
	if c != nil {
		_, path := match.SplitHTTP(name)
		m, ok = c.byName[path]
	}
	return m, ok
}

// require reports an error at line unless pattern matches a method. An HTTP path need do so only if it begins
// with the name of a service, as those of Connect do.
func (c *catalog) require(pattern string, report *document.Report, line int) {
	verb, pattern := match.SplitHTTP(pattern)
	if service, _ := descriptor.Split(pattern); verb != "" && c.services[service] == nil {
		return
	}
	// If any method matches, the first one at or after the pattern's prefix does.
	prefix, _, _ := strings.Cut(strings.TrimSuffix(pattern, "*"), "{")
	i, _ := slices.BinarySearchFunc(c.sorted, prefix, func(m fileformat.Method, prefix string) int { return strings.Compare(m.Name, prefix) })
	if i < len(c.sorted) && match.Covers(pattern, c.sorted[i].Name) || report.Full() {
		return
	}
	report.Errorf(line, "%s matches no method in the descriptors; %s", pattern, c.mend(prefix))
}

func (c *catalog) mend(fullMethod string) string {
	service, method := descriptor.Split(fullMethod)
	if methods := c.services[service]; len(methods) > 0 {
		return document.Suggest(method, methods)
	}
	if nearest, ok := document.Nearest(service, slices.Sorted(maps.Keys(c.services))); ok {
		return "did you mean the service " + nearest + "?"
	}
	return "mend the service's name, or add the descriptor set that has it"
}
