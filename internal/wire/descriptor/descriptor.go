// Package descriptor answers questions about methods from the protobuf descriptors in the program.
package descriptor

import (
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// MaxName is longer than any real name of a service or a method. Longer ones can come from the network.
const MaxName = 512

// Split parts "/pkg.Service/Method" into its service and its method.
func Split(fullMethod string) (service, method string) {
	service, method, _ = strings.Cut(strings.TrimPrefix(fullMethod, "/"), "/")
	return service, method
}

// Service returns the descriptor of the named service, or nil.
func Service(name string) protoreflect.ServiceDescriptor {
	// The registry looks up the name again for each dot in it.
	if len(name) > MaxName {
		return nil
	}
	// Not found is the only error, and leaves d nil.
	d, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	service, _ := d.(protoreflect.ServiceDescriptor)
	return service
}

// Method returns the descriptor of a method, or nil.
func Method(fullMethod string) protoreflect.MethodDescriptor {
	name, method := Split(fullMethod)
	service := Service(name)
	if service == nil {
		return nil
	}
	return service.Methods().ByName(protoreflect.Name(method))
}

// Idempotent reports whether the method's idempotency_level is NO_SIDE_EFFECTS or IDEMPOTENT.
func Idempotent(fullMethod string) bool {
	method := Method(fullMethod)
	if method == nil {
		return false
	}
	options, _ := method.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN
}
