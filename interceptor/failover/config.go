package failover

import (
	"encoding/json"
	"errors"
	"fmt"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/roundrobin"
	"google.golang.org/grpc/serviceconfig"
)

// A config names the child policy that does the balancing, and holds that policy's own config.
type config struct {
	serviceconfig.LoadBalancingConfig
	child       balancer.Builder
	childConfig serviceconfig.LoadBalancingConfig
	// childText is the JSON that childConfig was parsed from.
	childText json.RawMessage
}

func defaultConfig() *config {
	return &config{child: balancer.Get(roundrobin.Name), childText: json.RawMessage("{}")}
}

// MarshalJSON writes the config in the form that ParseConfig reads. Under xDS, grpc-go marshals a parsed config
// and parses it again on the way to the balancer. Without this method the unexported fields would be dropped,
// and the child would silently become round_robin.
//
// It writes the child's original text, because the child's parsed config may not survive marshaling either.
func (c *config) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string][]map[string]json.RawMessage{"childPolicy": {{c.child.Name(): c.childText}}})
}

// ParseConfig ignores fields that it does not know, as gRPC requires of every policy.
func (builder) ParseConfig(text json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	var given struct {
		ChildPolicy []map[string]json.RawMessage `json:"childPolicy"`
		// A service config is protobuf's JSON, which allows either spelling of a name.
		SnakeCase []map[string]json.RawMessage `json:"child_policy"`
	}
	if err := json.Unmarshal(text, &given); err != nil {
		return nil, fmt.Errorf(`%s takes {"childPolicy": [{"name": {...}}]}: %w`, Name, err)
	}
	var unknown []string
	for _, entry := range append(given.ChildPolicy, given.SnakeCase...) {
		if len(entry) != 1 {
			return nil, fmt.Errorf("%s: each entry of childPolicy names one policy, not %d", Name, len(entry))
		}
		for name, childText := range entry {
			if child := balancer.Get(name); child != nil {
				return parseChild(child, childText)
			}
			unknown = append(unknown, name)
		}
	}
	if unknown != nil {
		return nil, fmt.Errorf("%s: no policy in childPolicy %q is registered; check its name, and import its package", Name, unknown)
	}
	return defaultConfig(), nil
}

func parseChild(child balancer.Builder, text json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	if child.Name() == Name {
		return nil, errors.New(Name + " cannot be its own child")
	}
	c := &config{child: child, childText: text}
	if parser, ok := child.(balancer.ConfigParser); ok {
		var err error
		if c.childConfig, err = parser.ParseConfig(text); err != nil {
			return nil, fmt.Errorf("%s: child policy %s: %w", Name, child.Name(), err)
		}
	}
	return c, nil
}
